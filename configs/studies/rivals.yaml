# The best rules of which_rule.yaml, in its set-up, against the attacks of witness.yaml that vary
# their strength. A worst case over these few is an upper bound on the one over them all.
workers: 11
byzantine: 4
model: mlp
holdout: 0
momentum: 0.9
optimizer: adam:beta1=0
lr: 0.003
schedule: linear
steps: 200
eval_every: 200
log_every: 200
checkpoint_every: 1000

grid:
  - partition: "dirichlet:alpha=0.5"
    gar: [arc+caf, caf, median, hc_krum, centered_clipping, dnc]
    attack: &strengths ["nudge:push=sign", "nudge:size=2", "patient:push=sign", label_flip]
    seed: &seeds [0, 1, 2, 3, 4]
  - partition: iid
    gar: [smea, arc+caf, nnm+trimmed_mean, foolsgold, centered_clipping]
    attack: *strengths
    seed: *seeds
