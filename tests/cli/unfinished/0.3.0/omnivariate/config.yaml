# lightning.pytorch==2.6.6
seed_everything: 0
model:
  class_path: zoo.OmnivariateDecisionTree
  init_args:
    n_features: 0
    n_outputs: 0
    kinds:
    - univariate
    - linear
    - nonlinear
    selection: accuracy
    min_rows: 10
data:
  class_path: zoo.datamodules.TableDataModule
  init_args:
    path: ./rows.csv
    target: grade
    val_fraction: 0.1
    test_fraction: 0.2
    n_folds: 5
    derive_features: true
    memory_cap_mb: 1024.0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  callbacks:
  - class_path: zoo.callbacks.TreeDeepening
    init_args:
      growth_policy: gain
      mode: level
      max_depth: 12
      jitter: 0.2
      price: 2.0
  fast_dev_run: false
  max_epochs: 150
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
refit: false
