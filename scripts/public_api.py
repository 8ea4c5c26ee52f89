"""Lists the public API from the pages of `cargo doc`. CI compares the result with `public-api.txt`.

cargo doc --no-deps && python3 scripts/public_api.py > public-api.txt
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "target/doc/residuum"
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
METHOD = re.compile(r'<h4 class="code-header">(pub .*?)</h4>', re.DOTALL)
IMPLEMENTATION = re.compile(r'<h3 class="code-header">(impl.*?)</h3>', re.DOTALL)


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*tooltip.*?</a>", "", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", markup)).split()).replace("( ", "(").replace(", )", ")")


def lines() -> Iterator[str]:
    for link in sorted(set(re.findall(r'<li><a href="([^"#]+\.html)">', (DOCS / "all.html").read_text()))):
        *modules, file = link.split("/")
        name, page = "::".join([*modules, file.split(".")[1]]), (DOCS / link).read_text()
        own, _, automatic = page.partition('id="synthetic-implementations"')
        found = [plain(text) for pattern in (DECLARATION, METHOD) for text in pattern.findall(own)]
        if file.startswith("constant."):
            # A constant's type is promised. Its value may depend on the compiler.
            found = [found[0].partition(" = ")[0]]
        yield from (f"{name}: {text}" for text in found)
        headers = IMPLEMENTATION.findall(own) + IMPLEMENTATION.findall(automatic.partition('id="blanket-')[0])
        traits = {match[1] for text in headers if (match := re.match(r"impl(?:<.*?>)? (.+?) for ", plain(text)))}
        # The compiler's unstable markers come and go.
        stable = sorted(own for own in traits if not re.search("Freeze|Unpin|Unwind|Structural|^!", own))
        if stable:
            yield f"{name}: impl {', '.join(stable)}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
