//! A page's pictures without a browser. The page's own script draws them, so the two cannot differ.

use rquickjs::{CatchResultExt, Context, Runtime};

use super::page::{DATA, DRAWING, PAGE_SCRIPT};
use crate::{Error, Result, error::ensure};

/// The maps, charts and circuits of a [page](super::View::to_html), one below another in one SVG file.
/// Only the page's data is read, and none of its script.
///
/// ```
/// use residuum::report::{Figures, View, pictures};
///
/// let mut view = View::default();
/// view.lines("Norm by layer", &Figures::new().axis("layer", 0..2).value("norm", [1.5, 4.0])?, &["norm"])?;
/// assert!(pictures(&view.to_html(""))?.contains("<polyline"));
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If it has no such picture.
pub fn pictures(page: &str) -> Result<String> {
    let data = page.split_once(DATA).and_then(|(_, rest)| rest.split_once("</script>"));
    let script =
        [include_str!("svg/document.js"), PAGE_SCRIPT, DRAWING, include_str!("svg/pictures.js")];
    let failed = |error: &dyn std::fmt::Display| {
        Error::Input(format!("the pictures could not be drawn: {error}"))
    };
    let context = Runtime::new()
        .and_then(|runtime| Context::full(&runtime))
        .map_err(|error| failed(&error))?;
    let svg: String = context.with(|context| {
        let given = context.globals().set("data", data.map_or("{}", |(data, _)| data));
        given
            .and_then(|()| context.eval(script.concat()))
            .catch(&context)
            .map_err(|error| failed(&error))
    })?;
    ensure!(!svg.is_empty(), "this result has no map, chart or circuit for --svg");
    Ok(svg)
}
