"""The kinds of job, and the inputs, outputs, layer rules and record that they share."""
