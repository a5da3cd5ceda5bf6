// Reads a step's table, which `Batch.load` fills. `Context.batch_arguments` binds it.

struct Span { row: u32, count: u32, past: u32, first_page: u32, read_slot: u32, write_slot: u32 }

// Returns a sequence's entry: the decodes come first, then the prefills. An unused one has a count of 0.
fn span_of(sequence: u32) -> Span {
    let at = params.spans + sequence * SPAN_FIELDS;
    return Span(table[at], table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u], table[at + 5u]);
}

// Returns the entry of the sequence that has this row, which must not be padding.
fn span_of_row(row: u32) -> Span {
    var sequence = min(row, params.decodes);
    while row - span_of(sequence).row >= span_of(sequence).count { sequence++; }
    return span_of(sequence);
}

fn position_of(row: u32) -> u32 { return table[params.positions + row]; }
fn slot_of_row(row: u32) -> u32 { return table[params.slots + row]; }
fn is_padding(row: u32) -> bool { return i32(slot_of_row(row)) < 0; }

fn coordinates_of(row: u32) -> vec3u {
    let at = params.coordinates + 3u * row;
    return vec3u(table[at], table[at + 1u], table[at + 2u]);
}

fn key_range_of(row: u32) -> vec2u {
    return vec2u(table[params.key_ranges + 2u * row], table[params.key_ranges + 2u * row + 1u]);
}

fn slot_at(span: Span, position: u32) -> u32 {
    return table[params.pages + span.first_page + position / PAGE] * PAGE + position % PAGE;
}
