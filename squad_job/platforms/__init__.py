"""Starts the job on one host, on hosts by ssh, or on SageMaker, Kubernetes or Slurm. It needs no TensorFlow."""
