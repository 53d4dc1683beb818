"""Which chains are sites, whatever their spelling, and that a rewrite keeps eager's values."""
