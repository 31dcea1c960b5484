"""Which examples each step sees, and how they become a padded batch."""
