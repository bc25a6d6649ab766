# The thesis's Table 1 and accuracy curves: 100 clients, of whom 30 attack, for 100 rounds.
mode: hierarchical
eval_every: 5

grid:
  - cohort_size: &sizes [2, 4, 6, 2-6]
    attack: &attacks [sign_flip, noise, backdoor]
    defense: [scoring, bayesian, belief]
    seed: &seeds [0, 1, 2, 3, 4]

  # The curves' references: clean training, no defence, and dropping cohorts without removal.
  - {cohort_size: *sizes, attack: none, defense: none, seed: *seeds}
  - {cohort_size: *sizes, attack: *attacks, defense: [none, drop], seed: 0}

  # Does belief remove anyone when no one attacks?
  - cohort_size: 4
    attack: none
    defense: belief
    seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
