"""What validate checks. Each check yields problems, and each problem says what to type."""
