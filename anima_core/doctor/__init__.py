"""`anima doctor`: checking that this machine trains correctly, with no download."""
