#!/usr/bin/env bash
# The default recipe on SageMaker spot instances, reading from FSx for Lustre. Add --dry_run to see the request.
#
# A VPC with FSx often has no internet. So first, on a machine that has both:  squad-job prepare --fsx_prefix /fsx/squad
set -euo pipefail
exec "${PYTHON:-python}" -m squad_job submit sagemaker \
  --image "${IMAGE:?the image in ECR}" --role "${ROLE:?the ARN of the role}" --s3_output "${S3_OUTPUT:?s3://BUCKET/PREFIX}" \
  --fsx_id "${FSX_ID:?fs-ID}" --fsx_path "/${FSX_MOUNT_NAME:?the mount name of the file system}/squad" \
  --subnets "${SUBNET:?subnet-ID}" --security_groups "${SECURITY_GROUP:?sg-ID}" \
  --instance_type ml.p4d.24xlarge --nodes 1 --spot --wait "$@"
