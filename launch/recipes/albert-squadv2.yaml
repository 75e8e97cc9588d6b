# For 8 GPUs:  launch/run.sh --config launch/recipes/albert-squadv2.yaml
# aws-samples/deep-learning-models reports EM 75.2 and F1 78.4 for this recipe.
model: albert/albert-base-v2
dataset: squadv2
per_gpu_batch_size: 6
total_steps: 8144
warmup_steps: 814
learning_rate: 3e-5
