"""What lets slime's and Miles's launch scripts and hook files work unchanged."""
