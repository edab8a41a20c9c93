"""The sessions, which plan and run steps of training and inference."""
