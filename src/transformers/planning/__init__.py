"""Plans and explains where the weights of a model go, from its config alone. `plan_placement` is the public name."""
