import html
import re

import pytest
from markdown_it import MarkdownIt

from engine.operations.merge.document import describe_merge
from engine.operations.merge.report import Report
from engine.reports.render import RENDERERS, to_html, to_markdown
from tests.support import relatives

A, B = relatives(2, 4, 6)
NAME = "<img src=x onerror=alert(1)> | **b** _i_ [l](http://x) `c` &amp; \\ $m$"


@pytest.mark.parametrize(
    "render", [to_html, lambda r: MarkdownIt().enable("table").render(to_markdown(r))]
)
def test_names_stay_text(merge, render):
    page = render(describe_merge(merge({"w": A, NAME: A, "a\n# b\x1b": A}, {"w": B}).report))
    cells = [html.unescape(cell) for cell in re.findall("<td>([^<]*)</td>", page)]
    assert {NAME, r"a\n# b\x1b"} <= set(cells)
    assert "<img" not in page


def test_json_round_trips(merge):
    report = merge({"w": A, NAME: A}, {"w": B}).report
    assert (
        Report.model_validate_json(b"".join(RENDERERS[".json"](describe_merge(report)))) == report
    )


def test_a_token_stays_text_in_a_heading(merge):
    report = merge({"<cat-toy>": A}, {"<cat-toy>": B}).report
    page = MarkdownIt().render(to_markdown(describe_merge(report)))
    assert "<h2>Rows of &lt;cat-toy&gt;</h2>" in page
