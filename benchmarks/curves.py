"""Validation loss against time, as a small SVG."""

import math

Lines = dict[str, list[dict[str, float]]]
WIDTH, HEIGHT, LEFT, BOTTOM = 640, 340, 50, 40
_DASHES = ("none", "8 3", "2 3", "8 3 2 3")


def draw(peers: Lines, ours: Lines, target: float) -> str:
    points = [point for line in (peers | ours).values() for point in line]
    longest, low, high = max(p["seconds"] for p in points), target - 0.15, max(p["loss"] for p in points) + 0.1

    def x(seconds: float) -> int:
        return round(LEFT + seconds / longest * (WIDTH - LEFT - 20))

    def y(loss: float) -> int:
        return round(10 + (high - loss) / (high - low) * (HEIGHT - BOTTOM - 10))

    def line(places: list[tuple[int, int]], colour: str, dashes: str = "none") -> str:
        path = " ".join(f"{a},{b}" for a, b in places)
        return (
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"/>'
        )

    def text(a: int, b: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{a}" y="{b}" text-anchor="{anchor}">{words}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for loss in (half / 2 for half in range(math.ceil(2 * low), math.floor(2 * high) + 1)):
        parts += [
            line([(LEFT, y(loss)), (x(longest), y(loss))], "#eee"),
            text(LEFT - 6, y(loss) + 4, f"{loss:g}", "end"),
        ]
    parts += [text(x(at), HEIGHT - BOTTOM + 16, str(at), "middle") for at in range(0, int(longest) + 1, 30)]
    parts += [text(WIDTH // 2, HEIGHT - 6, "validation loss against seconds of training", "middle")]
    parts += [
        line([(LEFT, y(target)), (x(longest), y(target))], "#333", "1 3"),
        text(LEFT + 4, y(target) - 4, "target"),
    ]
    styled = [
        (name, own, colour, _DASHES[number % len(_DASHES)])
        for lines, colour in ((peers, "#b45309"), (ours, "#1d4ed8"))
        for number, (name, own) in enumerate(lines.items())
    ]
    for row, (name, own, colour, dashes) in enumerate(styled):
        parts += [line([(x(point["seconds"]), y(point["loss"])) for point in own], colour, dashes)]
        parts += [line([(430, 16 + 15 * row), (460, 16 + 15 * row)], colour, dashes), text(466, 20 + 15 * row, name)]
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
