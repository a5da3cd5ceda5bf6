// Copies a buffer, to measure the bandwidth. The queue's own copies may go through a slower engine.

fn main() {
    let i = group.x * THREADS + lane;
    copied[i] = source[i];
}
