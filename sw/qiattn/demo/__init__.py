"""What ``qiattn demo`` runs and draws."""
