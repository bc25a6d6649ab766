"""Detectors score each cohort's mean against what attack-free runs gave."""
