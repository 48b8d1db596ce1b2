"""The tiles of `models.counting` as an ONNX loop, so that an exported model repeats `model.count` on large photos."""

import onnx

from crowdops.models.base import CountSettings

# Vectors hold (vertical, horizontal). The network's nodes go between the body's `window` and `tile_density`.
_GRAPH = """
count (float[batch, 3, height, width] images) => (float[batch, 1, rows, columns] density, float[batch] count) {{
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    sixteen = Constant<value_ints = [16]>()
    axes = Constant<value_ints = [2, 3]>()
    summed_axes = Constant<value_ints = [1, 2, 3]>()
    tile_side = Constant<value_ints = [{tile}]>()
    tile_step = Constant<value_ints = [{step}]>()
    tile_margin = Constant<value_ints = [{margin}]>()
    stride = Constant<value_ints = [{stride}]>()
    stride_less_1 = Sub(stride, one)
    step_less_1 = Sub(tile_step, one)
    fifteen = Sub(sixteen, one)

    size = Shape<start = 2>(images)
    beyond = Sub(size, tile_side)
    overhang = Max(beyond, zero)
    overhang_up = Add(overhang, fifteen)
    sixteenths = Div(overhang_up, sixteen)
    last_start = Mul(sixteenths, sixteen)
    last_start_up = Add(last_start, step_less_1)
    last_place = Div(last_start_up, tile_step)
    places = Add(last_place, one)
    places_across = Gather(places, one)
    tiles = ReduceProd<keepdims = 0>(places)

    size_up = Add(size, stride_less_1)
    cells = Div(size_up, stride)
    batch_size = Shape<end = 1>(images)
    map_shape = Concat<axis = 0>(batch_size, one, cells)
    blank = ConstantOfShape(map_shape)
    always = Constant<value = bool {{1}}>()

    density = Loop(tiles, always, blank) <body = tile (int64 number, bool going, float[?, ?, ?, ?] so_far)
        => (bool still_going, float[?, ?, ?, ?] with_tile) {{
        still_going = Identity(going)
        tile_row = Div(number, places_across)
        tile_column = Mod(number, places_across)
        place = Concat<axis = 0>(tile_row, tile_column)
        regular_start = Mul(place, tile_step)
        window_start = Min(regular_start, last_start)
        window_stop = Add(window_start, tile_side)
        window = Slice(images, window_start, window_stop, axes)

        is_first = Equal(place, zero)
        is_last = Equal(place, last_place)
        inner_start = Add(regular_start, tile_margin)
        inner_stop = Add(inner_start, tile_step)
        own_start = Where(is_first, zero, inner_start)
        own_stop = Where(is_last, size_up, inner_stop)
        first_cell = Div(own_start, stride)
        stop_cell = Div(own_stop, stride)
        origin = Div(window_start, stride)
        cut_start = Sub(first_cell, origin)
        cut_stop = Sub(stop_cell, origin)
        own = Slice(tile_density, cut_start, cut_stop, axes)
        cells_after = Sub(cells, stop_cell)
        around = Concat<axis = 0>(first_cell, cells_after)
        placed = Pad(own, around, , axes)
        with_tile = Add(so_far, placed)
    }}>
    count = ReduceSum<keepdims = 0>(density, summed_axes)
}}
"""


def add_tiling(model: onnx.ModelProto, settings: CountSettings, stride: int) -> None:
    """Turn `model`, which maps `window` to `tile_density`, into one that maps `images` to `density` and `count`."""
    step = settings.tile - 2 * settings.margin
    graph = onnx.parser.parse_graph(_GRAPH.format(tile=settings.tile, step=step, margin=settings.margin, stride=stride))
    (body,) = (node.attribute[0].g for node in graph.node if node.op_type == "Loop")
    nodes = list(body.node)
    cut = 1 + [node.output[0] for node in nodes].index("window")
    del body.node[:]
    body.node.extend([*nodes[:cut], *model.graph.node, *nodes[cut:]])
    body.initializer.extend(model.graph.initializer)
    model.graph.CopyFrom(graph)
