# A first study, small enough for a laptop.
#   python -m ddp_byz.sweep configs/studies/first.yaml --out runs/first
#   python -m ddp_byz.report runs/first
model: mlp
lr: 0.01
steps: 100

grid:
  gar: [mean, median, krum, nnm+trimmed_mean]
  attack: [none, seesaw, seesaw_reverse, ipm]
  seed: [0, 1, 2]
