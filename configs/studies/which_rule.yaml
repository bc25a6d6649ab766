# Which rule should I use? Every rule and the usual chains against every attack.
workers: 11
byzantine: 4
model: mlp
holdout: 0
optimizer: sgd
lr: 0.5
schedule: linear
momentum: 0.9
steps: 200
eval_every: 40
log_every: 40
checkpoint_every: 1000

grid:
  partition: [iid, "dirichlet:alpha=0.5"]
  gar:
    - mean
    - median
    - trimmed_mean
    - meamed
    - krum
    - multi_krum
    - bulyan  # needs 19 workers for 4 attackers, so it is shown as not applicable
    - hc_krum
    - medoid
    - geometric_median
    - cosine_median
    - faba
    - cge
    - monna
    - aksel
    - mda
    - smea
    - caf
    - dnc
    - centered_clipping
    - signguard
    - fltrust
    - foolsgold
    - nnm+median
    - nnm+trimmed_mean
    - nnm+krum
    - nnm+geometric_median
    - nnm+caf
    - arc+caf
    - arc+nnm+trimmed_mean
    - arc+nnm+geometric_median
    - bucketing+centered_clipping
  attack:
    - none
    - norm
    - seesaw
    - seesaw_reverse
    - alie
    - ipm
    - optimal_alie
    - optimal_ipm
    - min_max
    - min_sum
    - fang_krum
    - fang_trim
    - mimic
    - sign_flip
    - noise
    - gaussian
    - label_flip
    - backdoor
    - nan
    - inf
    - bit_flip
  seed: [0, 1, 2]
