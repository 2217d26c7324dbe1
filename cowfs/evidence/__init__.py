"""What gives checkpoints their meaning: baselines, tests, notes, state files and reports."""
