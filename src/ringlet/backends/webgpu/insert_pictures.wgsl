// In a picture's rows the embeddings replace `x`, or with ADDS join it.

fn main() {
    let column = (group.x * THREADS + lane) * 4u;
    var value = load_x(group.y, column);
    if table[params.in_picture + group.y] > 0u {
        value {{ "+=" if ADDS else "=" }} load_embeddings(group.y, column);
    }
    store_out(group.y, column, value);
}
