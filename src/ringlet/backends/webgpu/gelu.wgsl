// WGSL has no erf, so this takes formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7 at most.

fn main() {
    let column = (group.x * THREADS + lane) * 4u;
    let value = load_x(group.y, column);
    let t = 1.0 / (1.0 + 0.3275911 * sqrt(0.5) * abs(value));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * value * value);
    store_out(group.y, column, value * select(1.0 - tail, tail, value < vec4f()));
}
