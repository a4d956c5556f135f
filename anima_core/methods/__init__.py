"""What can be trained. Each folder here is a method, whose `settings` module has its `Method` class."""
