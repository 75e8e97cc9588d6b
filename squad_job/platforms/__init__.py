"""Starting the job where its GPUs are: one host, hosts by ssh, SageMaker, Kubernetes and Slurm. No TensorFlow."""
