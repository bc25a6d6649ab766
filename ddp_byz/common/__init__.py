"""What every layer may use: specs, seeds, whole files and timing."""
