# For 1 GPU:  squad-job --config launch/recipes/bert-squadv1.yaml
# transformers' question-answering example reports EM 81.22 and F1 88.52 for this recipe.
model: google-bert/bert-base-uncased
dataset: squadv1
per_gpu_batch_size: 12
num_train_epochs: 2
warmup_steps: 0
learning_rate: 3e-5
