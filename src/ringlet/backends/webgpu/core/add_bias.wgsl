// Adds a bias to one row of logits, in place.

fn main() {
    let token = group.x * THREADS + lane;
    if token < WIDTH { store_logits(0u, token, load_logits(0u, token) + load_bias(0u, token)); }
}
