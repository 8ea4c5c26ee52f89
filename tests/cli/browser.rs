//! Chromium, driven through its DevTools protocol, so that clicks, keys and history are the real ones.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

/// Chromium takes commands on descriptor 3 and answers on 4. Its sandbox does not start as root.
const START: &str = "[ $(id -u) = 0 ] && as_root=--no-sandbox
    exec chromium $as_root --headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --window-size=1360,900 \
    --user-data-dir=. --remote-debugging-pipe 3<&0 4>&1 </dev/null >/dev/null 2>&1";

pub struct Browser {
    child: Child,
    messages: Receiver<Value>,
    /// The tab that commands go to.
    session: Option<Value>,
    sent: u64,
    folder: tempfile::TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", START]).current_dir(folder.path());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).split(0).map_while(Result::ok);
        let (sender, messages) = mpsc::channel();
        let mut parsed = answers.map(|bytes| serde_json::from_slice(&bytes).unwrap());
        thread::spawn(move || parsed.try_for_each(|message| sender.send(message)));

        let mut browser = Self { child, messages, session: None, sent: 0, folder };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Page.enable", json!({}));
        browser.call("Runtime.enable", json!({}));
        browser
    }

    fn send(&mut self, method: &str, params: Value) {
        self.sent += 1;
        let mut message = json!({"id": self.sent, "method": method, "params": params});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        write!(self.child.stdin.as_mut().unwrap(), "{message}\0").expect("Chromium is needed");
    }

    /// Reads up to a message. An exception in a page's script fails the test.
    fn wait_for(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let message = self.messages.recv_timeout(Duration::from_secs(120));
            let message = message.expect("Chromium is needed, and must answer");
            let is_thrown = message["method"] == "Runtime.exceptionThrown";
            assert!(!is_thrown && message["error"].is_null(), "{message}");
            if is_wanted(&message) {
                return message;
            }
        }
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        let id = self.sent;
        self.wait_for(|message| message["id"] == id)["result"].take()
    }

    /// Gives a command that changes the address, and waits until the page has settled there.
    fn navigate(&mut self, method: &str, params: Value) {
        self.send(method, params);
        let arrivals = ["Page.frameNavigated", "Page.navigatedWithinDocument"];
        self.wait_for(|message| arrivals.iter().any(|event| message["method"] == *event));
        self.run(
            "new Promise((done) => { const check = () => \
             setTimeout(document.readyState === 'complete' ? done : check, 50); check() })",
        );
    }

    pub fn visit(&mut self, address: &str) {
        self.navigate("Page.navigate", json!({"url": address}));
    }

    /// Opens a page under an address that no other has had.
    pub fn show(&mut self, page: &str) {
        let path = self.folder.path().join(format!("{}.html", self.sent));
        fs::write(&path, page).unwrap();
        self.visit(&format!("file://{}", path.display()));
    }

    pub fn open(&mut self, path: &Path) {
        self.show(&fs::read_to_string(path).unwrap());
    }

    pub fn reload(&mut self) {
        self.navigate("Page.reload", json!({}));
    }

    /// Presses Back for −1, and Forward for 1.
    pub fn go(&mut self, steps: i64) {
        let history = self.call("Page.getNavigationHistory", json!({}));
        let entry =
            &history["entries"][(history["currentIndex"].as_i64().unwrap() + steps) as usize];
        self.navigate("Page.navigateToHistoryEntry", json!({"entryId": entry["id"]}));
    }

    /// The value of a script's last expression.
    pub fn run(&mut self, script: &str) -> Value {
        let script = format!("{{ {script} }}");
        let params = json!({"expression": script, "awaitPromise": true, "returnByValue": true});
        let mut outcome = self.call("Runtime.evaluate", params);
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].take()
    }

    pub fn text(&mut self, script: &str) -> String {
        serde_json::from_value(self.run(script)).unwrap()
    }

    /// Presses the mouse's button at the first of some points of the window, and lets go at the last.
    pub fn drag(&mut self, points: &[Value], with_shift: bool) {
        let moves = points.iter().skip(1).map(|point| ("mouseMoved", point));
        let events = [("mousePressed", &points[0])].into_iter().chain(moves);
        for (kind, point) in events.chain([("mouseReleased", points.last().unwrap())]) {
            let params = json!({
                "type": kind, "x": point[0], "y": point[1], "button": "left", "clickCount": 1,
                "modifiers": if with_shift { 8 } else { 0 },
            });
            self.call("Input.dispatchMouseEvent", params);
        }
    }

    /// The point that lies a share of the way across the element that a script gives.
    pub fn point_in(&mut self, element: &str, share: f64) -> Value {
        self.run(&format!(
            "const element = {element}; element.scrollIntoView({{ block: 'nearest' }}); \
             const box = element.getBoundingClientRect(); \
             [box.x + {share} * box.width, box.y + box.height / 2]"
        ))
    }

    pub fn click(&mut self, element: &str) {
        let middle = self.point_in(element, 0.5);
        self.drag(&[middle], false);
    }

    /// Types a character at a time over what a field holds, and presses Enter.
    pub fn enter(&mut self, field: &str, text: &str) {
        self.run(&format!("{field}.focus(); {field}.select()"));
        for character in text.chars() {
            self.call("Input.insertText", json!({"text": character}));
        }
        let enter =
            json!({"type": "keyDown", "key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r"});
        self.call("Input.dispatchKeyEvent", enter);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends when its pipe is closed, which `wait` does first.
        let _ = self.child.wait();
    }
}
