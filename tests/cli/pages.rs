//! Pages, in Chromium.

use std::{collections::BTreeSet, fs};

use residuum::{
    Example, Experiment, Source,
    analysis::{
        circuit::{Circuit, Judging, Level},
        graph::{self, Settings},
    },
    methods::{graph::GraphPage, shared::CircuitReport},
    report::{Figures, View, embed},
};
use serde_json::{Value, json};

use crate::{
    Folder,
    browser::Browser,
    common::{Spec, assert_mentions, read_json},
};

const GRAPH: &str = "graph --prompt When_Mary_and_John --max-features 60";

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}

/// A browser with a command's page in it.
fn opened(folder: &Folder, line: &str) -> Browser {
    folder.run(&format!("{line} --html page.html"), 0);
    let mut browser = Browser::start();
    browser.open(&folder.path("page.html"));
    browser
}

/// The elements of a command's page once its script, and then `action`, have run.
fn drawn(folder: &Folder, line: &str, action: &str) -> String {
    let dom = opened(folder, line).text(&format!("{action}; document.body.innerHTML"));
    between(&dom, "<main>", "<script id=\"data\"").into()
}

/// The name and the text of the file that each button saves. They are caught on their way to the disk.
fn saved(browser: &mut Browser) -> (Vec<String>, Vec<String>) {
    let files = browser.run(
        "const names = [], texts = [];
        window.Blob = function ([text]) { texts.push(text) };
        URL.createObjectURL = () => '';
        HTMLAnchorElement.prototype.click = function () { names.push(this.download) };
        document.querySelectorAll('button').forEach((button) => button.click());
        const drawings = texts.filter((text) => text.startsWith('<svg'));
        if (drawings.some((text) => new DOMParser().parseFromString(text, 'image/svg+xml').querySelector('parsererror'))) throw 'broken';
        [names, texts]",
    );
    serde_json::from_value(files).unwrap()
}

/// Does each step in turn. Then Back, Forward, a reload and a return from another page must each bring
/// back what `look` saw at that address. Returns what it saw at the start, and after each step.
fn check_history(
    browser: &mut Browser,
    steps: &[&dyn Fn(&mut Browser)],
    look: impl Fn(&mut Browser) -> Value,
) -> Vec<Value> {
    let mut seen = vec![look(browser)];
    for step in steps {
        step(browser);
        let now = look(browser);
        assert!(!seen.contains(&now), "step {} changed nothing", seen.len());
        seen.push(now);
    }
    let back = seen.iter().rev().skip(1).map(|expected| (-1, expected));
    for (way, expected) in back.chain(seen[1..].iter().map(|expected| (1, expected))) {
        browser.go(way);
        assert_eq!(look(browser), *expected, "after a step of {way}");
    }
    browser.show("<p>Elsewhere");
    browser.go(-1);
    assert_eq!(Some(&look(browser)), seen.last(), "after a return");
    browser.reload();
    assert_eq!(Some(&look(browser)), seen.last(), "after a reload");
    seen
}

/// How many of the paths run through one of the boxes, and how many pairs of boxes and labels overlap.
/// A path ends at the rims of its own two boxes, so it has no business inside any.
fn collisions(browser: &mut Browser, paths: &str, boxes: &str) -> Value {
    browser.run(&format!(
        "const all = (selector) => [...document.querySelectorAll(selector)];
        const boxes = all('{boxes}').map((element) => element.getBBox());
        const isInside = (x, y) => boxes.some((b) => x > b.x + 0.5 && x < b.x + b.width - 0.5 && y > b.y + 0.5 && y < b.y + b.height - 0.5);
        const collides = (path) => {{
            for (let at = path.getTotalLength(); at > 0; at -= 6) {{
                const {{ x, y }} = path.getPointAtLength(at);
                if (isInside(x, y)) return true;
            }}
        }};
        const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
        [all('{paths}').filter(collides).length, boxes.flatMap((a, nth) => boxes.slice(0, nth).filter((b) => overlap(a, b))).length]"
    ))
}

#[test]
#[ignore = "needs Chromium"]
fn pages_say_what_was_run_and_draw_their_figures_and_answer_the_pointer() {
    let folder = Folder::new();
    let hover = "document.querySelectorAll('.cell')[6].dispatchEvent(new MouseEvent('mousemove', {bubbles: true}))";
    let map = drawn(&folder, "sweep --task task.jsonl", hover);
    let found = folder.json("sweep --task task.jsonl");
    assert_mentions(
        &map,
        &["residuum sweep --task task.jsonl", "<dt>model</dt>", "When Mary and John"],
    );
    assert_eq!(map.matches("class=\"cell\"").count(), 8);
    let tip = between(&map, "<div id=\"tip\"", "</div>").split_once("layer 1, head 2\neffect: ");
    let change = found["metric"][1][2].as_f64().unwrap() - found["baseline"].as_f64().unwrap();
    assert!((tip.unwrap().1.parse::<f64>().unwrap() / change - 1.0).abs() < 1e-3);

    // A tick's distance from zero's goes with the square root of its value.
    let tick = |element: &str| {
        let number = |start, end| between(element, start, end).parse::<f64>().unwrap();
        (number("x=\"", "\""), number(">", "<"))
    };
    let ticks = map.split("<text").filter(|element| element.contains("class=\"tick\""));
    let ticks: Vec<_> = ticks.map(tick).collect();
    let [(zero, _), (end, most), others @ ..] = &ticks[..] else { panic!("{ticks:?}") };
    assert!(others.len() >= 3);
    for (x, value) in others {
        let share = (x - zero) / (end - zero);
        assert!((share * share.abs() * most / value - 1.0).abs() < 0.01, "{ticks:?}");
    }

    let circuit = drawn(&folder, "discover --task task.jsonl --max-edges 9", "");
    assert_mentions(&circuit, &["<polyline", ">logits</text>", "Necessity", "When Mary and John"]);
    let heads = drawn(&folder, "judge --task task.jsonl --heads 0.1,1.2 --show-edges 3", "");
    assert_eq!(heads.matches("class=\"edge\"").count(), 3);
}

#[test]
#[ignore = "needs Chromium"]
fn a_page_saves_each_drawing_as_svg_and_its_numbers_as_csv() {
    let folder = Folder::new();
    let line = "sweep --task ids.jsonl --site resid --at each --csv out.csv";
    let (_, files) = saved(&mut opened(&folder, line));
    let csv = fs::read_to_string(folder.path("out.csv")).unwrap();
    let [whole, svg, of_map] = &files[..] else { panic!("{files:?}") };
    assert_eq!([whole, of_map], [&csv; 2]);
    assert_mentions(svg, &["http://www.w3.org/2000/svg", "Change in logit-diff", "--site resid"]);

    // The sixth small pattern is head 1.1's, and the file of the large one follows the pick.
    let mut browser = opened(&folder, "heads --tokens 5,6,7");
    browser.click("document.querySelectorAll('.head')[5]");
    let (_, files) = saved(&mut browser);
    let found = folder.json("attention --tokens 5,6,7 --heads 1.1");
    let last = files[3].lines().last().unwrap();
    let weight: f64 = last.rsplit(',').next().unwrap().parse().unwrap();
    assert!(last.starts_with("1,1,2,"), "{last}");
    assert!((weight - found["pattern"][0][2][2].as_f64().unwrap()).abs() < 6e-4);
    let token = folder.json("heads --tokens 5,6,7")["str_tokens"][2].clone();
    assert_eq!(files[2].matches(&format!(">2 {token}</text>")).count(), 2);
}

#[test]
#[ignore = "needs Chromium"]
fn a_graphs_page_checks_it_against_the_model_and_shows_a_features_contexts() {
    let mut browser = opened(&Folder::new(), &format!("{GRAPH} --corpus text.txt"));
    assert_mentions(&browser.text("$('details').innerHTML"), &["Does the model agree?", "<circle"]);
    let id = browser.text("nodes[data.ablations[0].node].id");
    browser.click("document.querySelector('tr.node')");
    let details = browser.text("$('details').textContent");
    assert_mentions(&details, &["Top contexts", &format!("scale feature {id} by=0")]);
}

#[test]
#[ignore = "needs Chromium"]
fn several_pages_in_one_notebook_do_not_clash() {
    let page = |title: &str, heads: usize| {
        let figures = Figures::by_head(1, heads).value("effect", vec![1.0; heads]).unwrap();
        let mut view = View::default();
        view.heat_map(title, &figures, "effect").unwrap();
        embed(&view.to_html(title))
    };
    let mut attention = View::default();
    attention.attention(&["x".into()], &[(0, 0), (0, 1)], |_, _, _| 1.0).unwrap();
    let attention = embed(&attention.to_html("c"));
    let mut browser = Browser::start();
    browser.show(&format!("{}{}{attention}", page("a", 2), page("b\"", 3)));
    let pages = "[...document.querySelectorAll('iframe')].map((frame) => frame.contentDocument)";
    let cells =
        format!("{pages}.map((page) => page.title + page.querySelectorAll('.cell').length)");
    assert_eq!(browser.run(&cells), json!(["a2", "b\"3", "c1"]));

    // A frame's controls work, and leave the notebook's address and history alone.
    let picked = browser.run(&format!(
        "const page = {pages}[2], before = history.length;
        page.querySelectorAll('.head')[1].dispatchEvent(new Event('click'));
        [page.querySelector('select').value, location.hash, history.length - before]"
    ));
    assert_eq!(picked, json!(["0.1", "", 0]));
}

#[test]
#[ignore = "needs Chromium"]
fn hostile_tokens_stay_text_in_every_kind_of_page() {
    let (folder, hostile) =
        (Folder::new(), "</script><!--<img/src=x/onerror=document.body.remove()>\u{1b}");
    let mut tokenizer = read_json(folder.path("tokenizer.json"));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(json!({
        "id": 85, "content": hostile, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": false,
    }));
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("text.txt", format!("a{hostile}b{hostile}"));
    for line in [
        "lens --tokens 5,85",
        "heads --tokens 85,85",
        "neuron 0.1,0.2,0.3 --corpus text.txt",
        "generate --tokens 85",
        "graph --tokens 85,85 --max-features 20",
    ] {
        let page = drawn(&folder, line, "");
        assert_mentions(&page, &["&lt;/script&gt;&lt;!--&lt;img"]);
        assert!(!page.contains('\u{1b}') && !page.contains("<img src"), "{line}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_head_that_is_named_drawn_and_saved_follows_the_address() {
    let mut browser = opened(&Folder::new(), "heads --tokens 5,6,7");
    let click = |browser: &mut Browser| browser.click("document.querySelectorAll('.head')[5]");
    let select = |browser: &mut Browser| {
        browser.run("const list = document.querySelector('select'); list.value = '0.2'; list.dispatchEvent(new Event('change'))");
    };
    let look = |browser: &mut Browser| {
        let (names, texts) = saved(browser);
        let shown = browser.run(
            "[location.hash, document.querySelector('select').value, document.querySelector('.picked').dataset.tip]",
        );
        json!([shown, names[3], &texts[3].lines().last().unwrap()[..3], texts[2]])
    };
    let seen = check_history(&mut browser, &[&click, &select], look);
    assert_eq!(seen[1][0], json!(["#head=1.1", "1.1", "head 1.1"]));
    assert_eq!([&seen[1][1], &seen[1][2]], ["attention-of-head-1-1.csv", "1,1"]);

    let page = browser.text("location.href.split('#')[0]");
    browser.visit(&format!("{page}#head=99.9"));
    assert_eq!(look(&mut browser)[3], seen[0][3]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_graphs_pruning_node_pins_and_search_follow_the_address() {
    let mut browser = opened(&Folder::new(), GRAPH);
    let click_node = |browser: &mut Browser, nth: usize, with_shift| {
        let point = browser.run(&format!(
            "const {{ x, y }} = nodes[data.ablations[{nth}].node], corner = $('overlay').getBoundingClientRect(); \
             [corner.x + x, corner.y + y]"
        ));
        browser.drag(&[point], with_shift);
    };
    let steps: [&dyn Fn(&mut Browser); 6] = [
        &|browser| click_node(browser, 0, false),
        &|browser| click_node(browser, 1, true),
        &|browser| click_node(browser, 2, true),
        &|browser| {
            browser.click("document.querySelectorAll('#pins [type=checkbox]')[0]");
            browser.click("document.querySelectorAll('#pins [type=checkbox]')[1]");
            browser.click("document.querySelector('#pins button')");
        },
        // A whole drag is one step of the history, and so is all that is typed.
        &|browser| {
            let points = [0.95, 0.8, 0.7, 0.6].map(|share| browser.point_in("$('pruning')", share));
            browser.drag(&points, false);
        },
        &|browser| {
            let id = browser.text("nodes[data.ablations[3].node].id");
            browser.enter("$('find')", &id);
        },
    ];
    let seen = check_history(&mut browser, &steps, |browser| {
        browser.run(
            "[$('pruning').value, $('find').value, shown.length, ...['shown', 'details', 'pins'].map((id) => $(id).textContent)]",
        )
    });
    assert_mentions(&seen[1].to_string(), &["Inputs", "Outputs", "Measured", "Promotes", "by=0"]);
    assert_mentions(&seen[4].to_string(), &["group (2)"]);
    assert!(seen[5][2].as_u64() < seen[4][2].as_u64());

    // Pins were once all that the address held.
    let page = browser.text("location.href.split('#')[0]");
    let pins = browser.text("encodeURIComponent(JSON.stringify([['mine', firstLogit.id]]))");
    browser.visit(&format!("{page}#{pins}"));
    assert_eq!(browser.run("state.groups.map((group) => group.name)"), json!(["mine"]));
    browser.visit(&format!("{page}#pins=[7]&pruning=x&node=%"));
    assert_eq!(browser.run("shown.length"), seen[0][2]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_graphs_page_gives_the_true_share_and_every_input_and_finds_exactly() {
    let model = Folder::new().model();
    let settings = Settings::default().max_features(200);
    let graph = graph::attribute(&model, &[5, 17, 42, 8], None, &settings, &|_, _| ()).unwrap();
    let mut browser = Browser::start();
    let (graph, mut view, mut page) = (std::sync::Arc::new(graph), View::default(), Vec::new());
    view.warnings(&["<i>Mind</i> this".into()]);
    GraphPage::new(graph.clone(), None, None).unwrap().write(&view, &mut page).unwrap();
    browser.show(std::str::from_utf8(&page).unwrap());
    assert_eq!(browser.text("$('warnings').innerText"), "Warning: <i>Mind</i> this");

    let address = browser.text("location.href");
    for pruning in [0.0, 0.5, 0.8] {
        browser.visit(&format!("{address}#pruning={pruning}"));
        let ids: Vec<String> =
            serde_json::from_value(browser.run("shown.map((node) => node.id)")).unwrap();
        let shown: f64 =
            ids.iter().map(|id| graph.nodes()[graph.find(id).unwrap()].influence).sum();
        let all: f64 = graph.nodes().iter().map(|node| node.influence).sum();
        let label = browser.text("$('shown').textContent");
        let stated: f64 = between(&label, "with ", "%").parse().unwrap();
        assert!((stated - 100.0 * shown / all).abs() < 0.1, "{label}: {}", shown / all);
    }

    let logit =
        graph.nodes().iter().position(|node| matches!(node.kind, graph::Kind::Logit(_))).unwrap();
    let inputs = graph.links().iter().filter(|link| link.target == logit).count();
    browser.enter("$('find')", &graph.nodes()[logit].id);
    assert!(inputs > 10);
    assert_eq!(browser.run("document.querySelectorAll('.links tr').length"), inputs);

    let mut find = |text: &str| {
        browser.enter("$('find')", text);
        browser.run("[state.selected?.label ?? null, $('found').textContent]")
    };
    let features: Vec<_> = graph
        .nodes()
        .iter()
        .filter(|node| node.is_kept)
        .filter_map(|node| node.feature())
        .collect();
    let places = |of: &graph::Feature| {
        features.iter().filter(|any| (any.layer, any.index) == (of.layer, of.index)).count()
    };
    let repeated = features.iter().find(|feature| places(feature) > 1).unwrap();
    let label = format!("{}.{}", repeated.layer, repeated.index);
    let found = find(&label);
    assert_eq!(found[0], label);
    assert_mentions(
        &found.to_string(),
        &[&format!("{} nodes", places(repeated)), &repeated.to_string()],
    );
    // On its way, this text is the label above.
    let longer = format!("{label}000");
    assert_eq!(find(&longer), json!([null, format!("Pruning kept no node named “{longer}”.")]));
}

#[test]
#[ignore = "needs Chromium"]
fn links_among_many_pins_meet_no_box_and_no_weight() {
    let folder = Folder::of(&Spec { layers: 6, vocab: 97, ..Spec::tiny("llama") }.checkpoint());
    let mut browser = opened(&folder, "graph --tokens 5,6,7,8 --max-features 200");
    // The two groups each have early and late nodes, so they feed each other.
    browser.run(
        "const some = data.ablations.map(({ node }) => nodes[node]).sort((a, b) => a.row - b.row);
        const group = (name, nth) => ({ name, nodes: [some[nth], some.at(-1 - nth), some[10 + nth]] });
        changePins([group('W'.repeat(40), 0), group('b', 1), ...[nodes[1], firstLogit, ...some.slice(13, 29)].map(alone)])",
    );
    let weights = browser.run(
        "state.groups.flatMap((a) => state.groups.filter((b) => a !== b && weightBetween(a, b))).length",
    );
    assert!(weights.as_u64().unwrap() > 50, "{weights}");
    assert_eq!(browser.run("document.querySelectorAll('.link text').length"), weights);
    assert_eq!(browser.run("document.querySelector('.link [text-anchor=end]') !== null"), true);
    assert_eq!(collisions(&mut browser, ".route", ".box rect, .link text"), json!([0, 0]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_circuits_edges_go_around_its_nodes_which_stand_by_layer() {
    let model = Spec { layers: 6, ..Spec::tiny("gpt2") }.model();
    let task = [Example::new([5, 6, 7]).corrupt([5, 8, 7]).answer([1]).foil([2])];
    let experiment = Experiment::new(&model, &task);
    let every_edge = Circuit::whole(&model, Level::Edges).unwrap();
    let mut browser = Browser::start();
    // The sparsest of these falls into parts that no edge joins, and the densest has too many to draw.
    for stride in [67, 7, 1] {
        let names = every_edge.members().map(|(name, _)| name).step_by(stride);
        let circuit = Circuit::of_edges(&model, names).unwrap();
        let judged = circuit.judge(&experiment, &Judging::default().members(20).draws(0)).unwrap();
        let report = CircuitReport::new(&circuit, &judged.faithfulness, Source::Corrupt);
        let mut view = View::default();
        view.circuit_report(&report.judgement(Some(&judged))).unwrap();
        let page = view.to_html("");
        assert_eq!(page, view.to_html(""));
        browser.show(&page);

        let edges = circuit.members().len();
        assert_eq!(browser.run("document.querySelectorAll('.edge').length"), edges.min(300));
        let caption = browser.text("document.querySelector('figcaption').textContent");
        assert_eq!(caption.contains(&format!("300 strongest of the {edges}")), stride == 1);
        assert_eq!(collisions(&mut browser, ".edge", ".node rect"), json!([0, 0]), "{stride}");
        let strays = browser.run(
            "const box = (name) => document.querySelector(`.node[data-tip='${name}'] rect`).getBBox();
            const isAt = ({ x, y }, b) => x >= b.x && x <= b.x + b.width && y >= b.y - 0.1 && y <= b.y + b.height + 10.1;
            [...document.querySelectorAll('.edge')].filter((edge) => {
                const [from, to] = edge.dataset.tip.match(/(.*)->([^<\\n]*)/).slice(1).map(box);
                return !(from.y > to.y && isAt(edge.getPointAtLength(0), from) && isAt(edge.getPointAtLength(1e9), to));
            }).length",
        );
        assert_eq!(strays, 0, "{stride}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_circuits_drawing_has_the_signs_of_its_tables_and_each_has_its_own_csv() {
    let folder = Folder::new();
    for (line, measure) in [
        ("discover --task task.jsonl --max-heads 3 --judge", "Members"),
        ("judge --task task.jsonl --heads 0.1,1.2,1.3", "Necessity"),
    ] {
        let mut browser = opened(&folder, line);
        let pairs = browser.run(&format!(
            "const tables = page.sections.filter(({{ title }}) => /^({measure}|The strongest)/.test(title));
            const listed = new Map(tables.flatMap(({{ rows }}) => rows));
            [...document.querySelectorAll('.node, .edge')].filter((part) => part.dataset.tip !== 'logits').map((part) => {{
                const [name, text] = part.dataset.tip.split('\\nchange: ');
                const [red, , blue] = (part.getAttribute('stroke') ?? part.firstChild.getAttribute('fill')).match(/\\d+/g);
                return [parseFloat(listed.get(name)), Number(text), blue - red];
            }})"
        ));
        let pairs: Vec<[f64; 3]> = serde_json::from_value(pairs).unwrap();
        assert!(pairs.len() > 5);
        for [listed, drawn, blueness] in pairs {
            assert!((listed - drawn).abs() < 2e-3 && blueness * drawn >= 0.0, "{line}: {listed}");
        }

        let (names, texts) = saved(&mut browser);
        for files in [names, texts] {
            assert_eq!(files.iter().collect::<BTreeSet<_>>().len(), files.len(), "{files:?}");
        }
        let unlike = browser.run(
            "page.sections.filter(({ rows, csv }) => rows && csv.trim().split('\\n').length !== rows.length + 1).length",
        );
        assert_eq!(unlike, 0, "{line}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_page_shows_its_warnings_first_and_as_text() {
    let mut view = View::default();
    view.text("The result");
    let mut other = View::default();
    other.warnings(&["<b>one".into(), "two\u{1b}".into()]);
    view.warnings(&["<b>one".into()]);
    view.append(other);
    assert_eq!(view.to_string(), "The result\n");
    let mut browser = Browser::start();
    browser.show(&view.to_html("Title"));
    let shown =
        browser.run("[...document.querySelectorAll('main p')].map((line) => line.innerText)");
    assert_eq!(shown, json!(["Warning: <b>one", "Warning: two\\u{1b}", "The result"]));
}
