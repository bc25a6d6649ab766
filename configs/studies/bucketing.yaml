# Karimireddy, He and Jaggi (2022): 5 of 25 workers mimic an honest one, with and without
# bucketing. Their figure is the mean of the last five evaluations, so report with --last 5.
workers: 25
byzantine: 5
attack: mimic:warmup=1
data_holders: honest
holdout: 0
model: cnn:second_relu=false,dense_dropout=0.5
optimizer: sgd
lr: 0.01
batch_size: 32
steps: 600
eval_every: 30
checkpoint_every: 1000

grid:
  - partition: [iid, sorted]
    gar:
      - mean
      - krum
      - median
      - geometric_median:iterations=8,nu=0.1
      - centered_clipping:tau=10,iterations=3
    seed: &seeds [0, 1, 2]

  - partition: sorted
    gar:
      - bucketing:size=2+mean
      - bucketing:size=2+krum
      - bucketing:size=2+median
      - bucketing:size=2+geometric_median:iterations=8,nu=0.1
      - bucketing:size=2+centered_clipping:tau=10,iterations=3
    seed: *seeds
