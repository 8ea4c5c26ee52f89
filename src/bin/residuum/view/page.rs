//! A view as one HTML file. The sections travel as JSON, which the script draws as text nodes, so
//! that no token can become markup.

use super::View;

impl View {
    pub fn page(&self, model: &str) -> serde_json::Result<String> {
        #[derive(serde::Serialize)]
        struct Data<'a> {
            model: &'a str,
            sections: &'a [super::Section],
        }
        let data = serde_json::to_string(&Data { model, sections: &self.sections })?;
        Ok(format!(
            r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>residuum</title>
<style>{}</style>
<main></main>
<div id="tip" hidden></div>
<script id="data" type="application/json">{}</script>
<script>{}{}{}</script>
</html>
"#,
            include_str!("page/style.css"),
            data.replace('<', "\\u003c"),
            include_str!("page/common.js"),
            include_str!("page/figures.js"),
            include_str!("page/sections.js"),
        ))
    }
}
