//! A view as one HTML file. The sections travel as JSON, which the script draws as text nodes, so
//! that no token can become markup.

use serde::Serialize;

use super::{
    View,
    section::{Section, csv_for_page},
};
use crate::text::printable;

/// The start of every page's script, for a method that has a page of its own. It makes elements in
/// which text stays text, lists warnings, and keeps the reader's choices in the address.
pub const PAGE_SCRIPT: &str = include_str!("page/basics.js");

/// The script that draws each kind of picture.
pub(super) const DRAWING: &str = concat!(
    include_str!("page/common.js"),
    include_str!("page/colour.js"),
    include_str!("page/map.js"),
    include_str!("page/chart.js"),
    include_str!("page/circuit.js"),
    include_str!("page/attention.js"),
);

/// What comes before the data in a page.
pub(super) const DATA: &str = r#"<script id="data" type="application/json">"#;

/// What the page's script is given.
#[derive(Serialize)]
struct Data<'a> {
    title: String,
    about: &'a [(String, String)],
    warnings: &'a [String],
    sections: &'a [Section],
    csv: Option<String>,
    has_figures: bool,
}

impl View {
    /// A self-contained page, which loads nothing from anywhere.
    pub fn to_html(&self, title: &str) -> String {
        let data = Data {
            title: printable(title),
            about: &self.about,
            warnings: &self.warnings,
            sections: &self.sections,
            csv: csv_for_page(self.figures()),
            has_figures: !self.figures().is_empty(),
        };
        let data = serde_json::to_string(&data).expect("lists, text and numbers always make JSON");
        format!(
            r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<title>residuum</title>
<style>{}</style>
<main></main>
<div id="tip" hidden></div>
{DATA}{}</script>
<script>{PAGE_SCRIPT}{DRAWING}{}</script>
</html>
"#,
            include_str!("page/style.css"),
            data.replace('<', "\\u003c"),
            include_str!("page/sections.js"),
        )
    }
}

/// A whole page as an element of another, such as a notebook. It is a frame that grows to fit, so
/// its scripts, styles and ids meet no others.
///
/// ```
/// use residuum::report::{View, embed};
///
/// assert!(embed(&View::default().to_html("Nothing yet")).starts_with("<iframe"));
/// ```
pub fn embed(page: &str) -> String {
    // A page that fills its window, as a graph's does, keeps the frame's height, or both would grow for ever.
    const FIT: &str = "const view = this.contentWindow, root = view.document.documentElement; \
        new view.ResizeObserver(() => { if (Math.abs(root.offsetHeight - view.innerHeight) > 1) \
        this.style.height = root.offsetHeight + 2 + 'px' }).observe(root)";
    let escaped =
        page.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;").replace('>', "&gt;");
    format!(
        r#"<iframe title="residuum" style="width:100%;height:720px;border:0" onload="{FIT}" srcdoc="{escaped}"></iframe>"#
    )
}
