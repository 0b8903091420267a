"""What every repair method trains with."""
