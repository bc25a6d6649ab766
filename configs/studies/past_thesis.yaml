# Cases that the thesis does not try, with the defence's defaults unchanged.
mode: hierarchical
defense: belief
device: cpu  # the mlp's runs share cores better than a GPU

grid:
  # Attacks that are harder to see, that start late, or that act half the time.
  - attack:
      - sign_flip:of=delta
      - backdoor:trigger=center
      - sign_flip:start=30
      - noise:start=30
      - backdoor:start=30
      - sign_flip:probability=0.5
      - noise:probability=0.5
      - backdoor:probability=0.5
    seed: &seeds [0, 1, 2, 3, 4]
  - {partition: iid, attack: "sign_flip:of=delta", seed: *seeds}

  # The honest mean reversed, at every strength.
  - attack: [ipm, "ipm:epsilon=8", "ipm:epsilon=64", "ipm:epsilon=1000", optimal_ipm, "ipm:start=40", none]
    seed: *seeds

  # What gets through.
  - attack:
      - sign_flip:of=delta,start=50
      - label_flip:start=70
      - mimic
      - backdoor:trigger=center,share=0.05
    seed: [0, 1, 2]
  - {attack: "ipm:epsilon=8", defense: scoring, seed: [0, 1, 2]}

  # Another model, and other data.
  - {model: cnn, precision: bf16, workers: 12, byzantine: 4, cohort_size: 2, steps: 30,
     attack: sign_flip, device: auto}
  - {dataset: fashion_mnist, attack: sign_flip, seed: *seeds}

  # Few clients, in pairs.
  - {workers: 4, byzantine: 1, cohort_size: 2, attack: sign_flip, seed: *seeds}
  - {workers: 12, byzantine: 4, cohort_size: 2, attack: sign_flip, seed: *seeds}
