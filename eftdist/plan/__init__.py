"""What a run will cost before it starts: estimates of memory and time, and advice that follows from them."""
