"""Reading a long history quickly, and in little memory."""
