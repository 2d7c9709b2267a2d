"""Works out the shapes, types and values of the inputs of a user's model, without importing a runtime."""
