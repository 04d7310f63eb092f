"""A drafter's files, as servers and other trainers read and write them."""
