# What has been released. Lists are words with spaces between.
names:
  Callback Config Example InputError JobError Predictor RunState Trainer __version__ load_model read_examples
  run_squad_and_get_results
  Collection read_document
attributes:
  Trainer: model tokenizer train evaluate predict save_model hyperparameter_search
  Callback: on_train_begin on_step_end on_log on_evaluate on_save on_train_end state_dict load_state_dict
  RunState:
    run_name config model logging_dir output_dir total_steps step rank history status results answers request_save
    request_evaluation request_stop
  Predictor: across_documents
  Example: id question context answers labelled unanswerable
  InputError: exit_code
  JobError: exit_code
calls:
  load_model: model_name_or_path
  read_examples: source
  read_document: path * encoding? cache_dir?
  Collection: documents * encoding? cache_dir?
  run_squad_and_get_results:
    model tokenizer run_name fsx_prefix per_gpu_batch_size checkpoint_frequency validate_frequency evaluate_frequency
    learning_rate warmup_steps total_steps dataset dummy_eval?
  Trainer:
    config? * model? tokenizer? train_examples? eval_examples? optimizer? schedule? compute_loss? compute_metrics?
    callbacks?
  Predictor: model * calibration?
  Predictor.__call__: question? context?
  Predictor.across_documents: question documents
  Trainer.train: ""
  Trainer.evaluate: examples?
  Trainer.predict: examples
  Trainer.save_model: path
  Trainer.hyperparameter_search: space? * n_trials? metric? direction? backend? trial_scheduler? ranks_per_trial?
settings:
  model_name_or_path: albert/albert-base-v2
  task: auto
  model_revision: null
  tokenizer_name: null
  dropout: null
  dataset: squadv2
  train_file: []
  validation_file: []
  validation_split: 0.1
  folds: null
  group_column: null
  add_unanswerable: 0.0
  question_column: null
  context_column: null
  answer_column: null
  id_column: null
  encoding: null
  strict: false
  max_train_samples: null
  max_eval_samples: null
  max_seq_length: 384
  doc_stride: 128
  max_query_length: 64
  version_2_with_negative: null
  overwrite_cache: false
  fsx_prefix: null
  run_name: null
  output_dir: null
  checkpoint_dir: null
  logging_dir: null
  cache_dir: null
  overwrite_output_dir: false
  restart: false
  total_steps: null
  num_train_epochs: null
  warmup_steps: null
  warmup_ratio: null
  per_gpu_batch_size: 6
  per_device_eval_batch_size: 32
  gradient_accumulation_steps: 1
  global_batch_size: null
  learning_rate: 3.0e-05
  lr_scheduler_type: polynomial
  end_learning_rate: 0.0
  poly_power: 1.0
  layerwise_lr_decay: 1.0
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-07
  max_grad_norm: 1.0
  seed: 42
  checkpoint_frequency: 500
  validate_frequency: 1000
  evaluate_frequency: 0
  logging_steps: 10
  checkpoint_minutes: null
  save_total_limit: 3
  metric_for_best_model: eval_f1
  load_best_model_at_end: false
  early_stopping_patience: null
  resume_from_checkpoint: null
  stall_timeout: 1800.0
  n_best_size: 20
  max_answer_length: 30
  align_to_words: null
  null_score_diff_threshold: 0.0
  language: squad
  multi_span: null
  span_threshold: null
  negative_ratio: null
  top_k: null
  min_confidence: null
  retrieve: null
  calibration: null
  prompt_template: null
  max_new_tokens: 32
  close_reasoning: null
  num_beams: 1
  teacher: []
  distill_alpha: 0.5
  distill_temperature: 2.0
  lora_rank: null
  lora_alpha: null
  lora_targets: []
  lora_init: default
  badam_switch_steps: null
  ensemble: []
  ensemble_weights: []
  fit_ensemble: null
  precision: auto
  batching: auto
  gradient_checkpointing: false
  skip_xla: false
  fp16_allreduce: false
  full_determinism: false
  eager: false
  profile_steps: null
  report_to: [tensorboard]
  log_model: false
  debug: false
  disable_tqdm: false
choices:
  task: auto extractive generative
  lr_scheduler_type: polynomial cosine constant
  language:
    squad ar de en es hi vi zh
    ko
    ja
  lora_init: default pissa
  precision: auto fp32 fp16 bf16
  batching: auto flat packed padded
  report_to: tensorboard mlflow wandb comet_ml azureml none
aliases:
  model: model_name_or_path
  name: run_name
  max_steps: total_steps
  batch_size: per_gpu_batch_size
  per_device_train_batch_size: per_gpu_batch_size
  per_gpu_eval_batch_size: per_device_eval_batch_size
  save_steps: checkpoint_frequency
  eval_steps: evaluate_frequency
switches: config fp16 bf16 skip_amp do_train do_eval
commands:  # SETTINGS stands for the settings, aliases and switches above
  train: SETTINGS version
  evaluate:
    SETTINGS
    context_file
  draft: SETTINGS context_file question_file generator generator_prompt max_questions
  predict: SETTINGS input question context context_file question_file
  compare:
    set
    SETTINGS fail_if_worse
  export: SETTINGS quantize
  serve:
    SETTINGS host port max_body_bytes max_queue
    context_file
    allowed_hosts max_tokens
  inspect:
    dump model_name_or_path model model_revision tokenizer_name question_column context_column answer_column id_column
    strict max_seq_length doc_stride max_query_length max_answer_length language
  score: null_odds question_column context_column answer_column id_column language multi_span span_threshold
  search: SETTINGS space n_trials metric direction backend trial_scheduler ranks_per_trial
  prepare: SETTINGS
  doctor: self_test model_name_or_path model
  submit sagemaker:
    SETTINGS image nodes instance_count job_name env dry_run role region instance_type volume_gb s3_output s3_data
    fsx_id fsx_path fsx_writable subnets security_groups spot max_hours wait
  submit kubernetes:
    SETTINGS image nodes instance_count job_name env dry_run gpus_per_node volume_claim cpus memory namespace
    shared_memory restarts secret non_root
    min_nodes
  submit slurm:
    SETTINGS image nodes instance_count job_name env dry_run gpus_per_node ranks_per_node cpus_per_rank time partition
    account mpi sbatch
run_names:
  "--dataset squadv2":
    albert-base-v2-squadv2-b5173f5f
  "--model a/b --train_file s3://c/d.csv --learning_rate 1e-4 --batch_size 8 --lora_rank 4 --bf16":
    b-d-e9de7ce8
printed:
  train:
    exact f1 total HasAns_exact HasAns_f1 HasAns_total NoAns_exact NoAns_f1 NoAns_total best_exact best_exact_thresh
    best_f1 best_f1_thresh
  score:
    exact f1 total HasAns_exact HasAns_f1 HasAns_total NoAns_exact NoAns_f1 NoAns_total best_exact best_exact_thresh
    best_f1 best_f1_thresh
  predict --input: questions output_dir
  predict --question:
    answer score start end
    confidence
  compare:
    exact f1 verdict settings questions contexts
    worse better
  export: output_dir float32_logit_difference same_answers questions exact f1
  inspect: format questions contexts unanswerable unlabelled repaired dropped
files:  # of the run `run`, under its prefix, with their keys
  models/bert-squad/run/config.json: ""
  models/bert-squad/run/model.safetensors: ""
  models/bert-squad/run/tokenizer.json: ""
  models/bert-squad/run/README.md: ""
  models/bert-squad/run/eval_predictions.json: ""
  models/bert-squad/run/eval_null_odds.json: ""
  models/bert-squad/run/eval_report.html: ""
  models/bert-squad/run/eval_review.csv: ""
  models/bert-squad/run/eval_private_eval_review.json: format_version sha256
  models/bert-squad/run/calibration.json: format_version task weights fitted_on held_out contexts
  models/bert-squad/run/eval_marks.json: format_version language model data settings questions
  models/bert-squad/run/run_config.json: model_name_or_path learning_rate
  models/bert-squad/run/eval_private_run_config.json: model_name_or_path learning_rate
  models/bert-squad/run/eval_private_squad_job.json: ""
  models/bert-squad/run/squad_job.json:
    format_version release run_name base_model course judging settings finished files results
  models/bert-squad/run/train_results.json:
    steps exported_step train_loss train_runtime windows_per_second tokens_per_second padding_share data_wait_seconds
    logging_seconds saving_seconds ranks global_batch batching precision
    rank_changes ranks_left ranks_joined rank_change_seconds
    against_start
  models/bert-squad/run/eval_results.json:
    exact f1 total HasAns_exact HasAns_f1 HasAns_total NoAns_exact NoAns_f1 NoAns_total best_exact best_exact_thresh
    best_f1 best_f1_thresh
  models/bert-squad/run/eval_nbest_predictions.json: text start end start_logit end_logit probability
  logs/bert-squad/run/metrics.jsonl:
    step epoch learning_rate grad_norm loss_scale windows_per_second tokens_per_second padding_share data_wait_seconds
    train_loss train_acc train_exact train_f1 train_precision train_recall val_loss val_acc val_exact val_f1
    val_precision val_recall eval_exact eval_f1 eval_hasans_exact eval_hasans_f1 eval_noans_exact eval_noans_f1
  checkpoints/bert-squad/run-step2.ckpt/manifest.json: format_version files sha256
  answers/predict_predictions.json: ""
  answers/predict_null_odds.json: ""
  answers/predict_nbest_predictions.json: text start end start_logit end_logit probability
  answers/predict_answers.jsonl:
    id question answer score start end
    confidence
  onnx/model.onnx: ""
  onnx/calibration.json: format_version task weights fitted_on held_out contexts span_threshold
  onnx/squad_job.json: format_version release onnx settings results
  onnx/eval_private_squad_job.json: ""
