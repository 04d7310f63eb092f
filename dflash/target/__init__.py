"""The target model: its files, its forward pass, and the work done with it."""
