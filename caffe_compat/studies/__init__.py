"""Training and scoring the many networks behind the two papers' tables."""
