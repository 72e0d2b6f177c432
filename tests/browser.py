"""Uses a page's charts as a person would."""

from tests.support import wait_until

# Chromium's own traffic has nowhere to go.
OFFLINE = ["--disable-quic", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]

_BROKEN_NUMBERS = r"""() => {
    const broken = [];
    for (const table of document.querySelectorAll("table")) {
        const texts = document.createTreeWalker(table, NodeFilter.SHOW_TEXT);
        while (texts.nextNode()) {
            for (const number of texts.currentNode.data.matchAll(/\d[\d.,]*\d/g)) {
                const range = new Range();
                range.setStart(texts.currentNode, number.index);
                range.setEnd(texts.currentNode, number.index + number[0].length);
                if (range.getClientRects().length > 1) broken.push(number[0]);
            }
        }
    }
    return broken;
}"""


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") == 360, seconds=20)  # charts resize
    return page.evaluate(_BROKEN_NUMBERS) == []


def loss_chart(page):
    return page.locator(".chart", has=page.get_by_role("heading", name="Loss", exact=True)).first


def point_at(chart, share, *, drag_to=None, touch=False):
    """Points at this share of the plot's width."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".u-over").bounding_box()
    x, y = box["x"] + share * box["width"], box["y"] + box["height"] / 2
    (chart.page.touchscreen.tap if touch else chart.page.mouse.move)(x, y)
    if drag_to:
        chart.page.mouse.down()
        chart.page.mouse.move(box["x"] + drag_to * box["width"], y, steps=4)
        chart.page.mouse.up()


def readout(chart):
    """Returns where the cursor is, and each line's value there."""
    values = chart.locator(".readout b").all_inner_texts()
    return chart.locator(".readout > div").first.inner_text(), [
        float(value) if value[-1].isdigit() else None for value in values
    ]


def press_until(chart, position):
    plot = chart.locator(".plot")
    for key in ("Home", *["PageDown"] * 5):
        plot.press(key)
    for _ in range(50):
        if readout(chart)[0] == position:
            return
        plot.press("ArrowRight")
    raise AssertionError(f"the keys never reached {position}")
