"""What a rule or an exchange does to the loss. None of these needs root."""
