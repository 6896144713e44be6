"""Fine-tuning a boundary model on a user's labelled pictures, as a thin face on `training`."""
