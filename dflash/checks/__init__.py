"""The validate stage's checks. Each yields problems, and each problem says what to type."""
