// Sums a token's products by its routes' weights, in a fixed order, and adds the shared expert's output.
#include "core/arithmetic.wgsl"

fn main() {
    let row = group.y;
    let column = (group.x * THREADS + lane) * 4u;
    var sum = vec4f();
    #for i in range(TOP_K)
    sum += load_products(row, {{ i }}u * HEIGHT + column) * bitcast<f32>(routes[row * ROUTES_WIDTH + TOP_K + {{ i }}u]);
    #endfor
    #if "added" in bound
    sum += load_added(row, column){{ " * sigmoid1(load_gate(row, 0u))" if "gate" in bound }};
    #endif
    store_out(row, column, sum);
}
