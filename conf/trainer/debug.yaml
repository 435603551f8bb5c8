# A few steps of everything, stopping at the operation that makes a NaN.
accelerator: cpu
max_epochs: 1
limit_train_batches: 2
limit_val_batches: 2
limit_test_batches: 2
limit_predict_batches: 2
log_every_n_steps: 1
detect_anomaly: true
