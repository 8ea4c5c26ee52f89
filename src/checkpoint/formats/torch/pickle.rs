//! Python's pickle format, read as data.
//!
//! A pickle is a program for a stack machine. Most of its instructions build numbers, strings and
//! containers. The dangerous ones import a name and call it. Here a name must be one that the caller
//! knows, and a call is only written down, as an [`Object::Call`] for the caller to look at.
//!
//! All objects live in one list and refer to each other by index. So nothing recurses, however deep
//! or cyclic the pickle is, and an object that is used twice is not copied. An instruction adds at
//! most one object, so the limit on instructions bounds both time and memory.

use std::{collections::HashMap, path::Path};

use crate::{Error, Result, checkpoint::formats::stored::cut_off, limits};

/// The most instructions in one pickle. A tensor takes about 35.
const INSTRUCTIONS: usize = 1 << 21;
/// The most bytes in the name of a module, of a function or of a tensor.
pub const NAME_BYTES: usize = 512;

/// An object's index in its [`Pickle`].
#[derive(Clone, Copy)]
pub struct Id(u32);

pub enum Object<'a> {
    None,
    Integer(i64),
    Text(&'a str),
    /// A boolean, a float, a long integer or a string of bytes. No tensor is described by one.
    OtherScalar,
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values, in the order in which they were set.
    Dict(Vec<[Id; 2]>),
    /// A name that would be imported, without its module.
    Global(&'a str),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to something that is stored outside the pickle.
    Persistent(Id),
}

pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle from the start of `input`, and moves `input` past it. Any global but
    /// `collections.OrderedDict` is refused unless `is_known(module, name)`.
    pub fn read(
        path: &Path,
        input: &mut &'a [u8],
        is_known: fn(&str, &str) -> bool,
    ) -> Result<Self> {
        let mut machine = Machine {
            path,
            input,
            is_known,
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
            instructions: 0,
        };
        loop {
            machine.count_instructions(1)?;
            match machine.bytes()? {
                [op::STOP] => break,
                [opcode] => machine.step(opcode)?,
            }
        }
        *input = machine.input;
        Ok(Self { root: machine.pop()?, objects: machine.objects })
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0 as usize]
    }

    pub fn objects(&self) -> &[Object<'a>] {
        &self.objects
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        let Object::Text(text) = self.get(id) else { return None };
        Some(text)
    }

    /// An integer that is not negative.
    pub fn count(&self, id: Id) -> Option<usize> {
        let Object::Integer(integer) = self.get(id) else { return None };
        usize::try_from(*integer).ok()
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        let Object::Sequence(items) = self.get(id) else { return None };
        Some(items)
    }

    pub fn dict(&self, id: Id) -> Option<&[[Id; 2]]> {
        let Object::Dict(entries) = self.get(id) else { return None };
        Some(entries)
    }

    /// The value under `key`, if `dict` is a dict that has it.
    pub fn entry(&self, dict: Id, key: &str) -> Option<Id> {
        let [_, value] = self.dict(dict)?.iter().rfind(|[id, _]| self.text(*id) == Some(key))?;
        Some(*value)
    }

    /// A global's name, without its module.
    pub fn global(&self, id: Id) -> Option<&'a str> {
        let Object::Global(name) = self.get(id) else { return None };
        Some(name)
    }

    /// The function's name and the arguments of a call.
    pub fn call(&self, id: Id) -> Option<(&'a str, &[Id])> {
        let Object::Call { function, arguments } = self.get(id) else { return None };
        Some((self.global(*function)?, self.sequence(*arguments)?))
    }
}

/// The opcodes of protocols 2 to 5 that a file of tensors can hold, as `pickletools` names them.
mod op {
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const LONG1: u8 = 0x8a;
    pub const BINFLOAT: u8 = b'G';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const TUPLE: u8 = b't';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const EMPTY_DICT: u8 = b'}';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const GLOBAL: u8 = b'c';
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const REDUCE: u8 = b'R';
    pub const BUILD: u8 = b'b';
    pub const BINPERSID: u8 = b'Q';
}

struct Machine<'a, 'p> {
    path: &'p Path,
    /// The bytes that have not been read yet.
    input: &'a [u8],
    is_known: fn(&str, &str) -> bool,
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The stack's height at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
    instructions: usize,
}

impl<'a> Machine<'a, '_> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => self.take(1).map(drop)?,
            op::FRAME => self.take(8).map(drop)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::APPEND | op::APPENDS | op::ADDITEMS => {
                let items =
                    if opcode == op::APPEND { self.pop_many(1)? } else { self.pop_to_mark()? };
                match self.top_object()? {
                    Object::Sequence(sequence) => sequence.extend(items),
                    _ => return Err(self.malformed("it appends to what is not a list")),
                }
            }
            op::SETITEM | op::SETITEMS => {
                let items =
                    if opcode == op::SETITEM { self.pop_many(2)? } else { self.pop_to_mark()? };
                match (self.top_object()?, items.as_chunks()) {
                    (Object::Dict(dict), (entries, [])) => dict.extend(entries),
                    _ => return Err(self.malformed("it sets items that make no dict")),
                }
            }
            op::BINPUT | op::LONG_BINPUT => {
                let key = self.unsigned(opcode == op::BINPUT)?;
                self.memo.insert(key, self.top()?);
            }
            op::MEMOIZE => drop(self.memo.insert(self.memo.len(), self.top()?)),
            op::BINGET | op::LONG_BINGET => {
                let key = self.unsigned(opcode == op::BINGET)?;
                let id = self.memo.get(&key).ok_or_else(|| self.malformed("a memo is missing"))?;
                self.stack.push(*id);
            }
            // A state dict has one attribute, `_metadata`, which holds its modules' versions.
            op::BUILD => {
                self.pop()?;
                if !matches!(self.top_object()?, Object::Dict(_)) {
                    return Err(self.malformed("it sets attributes of what is not a dict"));
                }
            }
            _ => {
                let object = self.new_object(opcode)?;
                self.stack.push(Id(self.objects.len() as u32));
                self.objects.push(object);
            }
        }
        Ok(())
    }

    fn new_object(&mut self, opcode: u8) -> Result<Object<'a>> {
        Ok(match opcode {
            op::NONE => Object::None,
            op::NEWTRUE | op::NEWFALSE => Object::OtherScalar,
            op::BININT => Object::Integer(i32::from_le_bytes(self.bytes()?).into()),
            op::BININT1 => Object::Integer(u8::from_le_bytes(self.bytes()?).into()),
            op::BININT2 => Object::Integer(u16::from_le_bytes(self.bytes()?).into()),
            op::LONG1 => long_integer(self.counted(true)?),
            op::BINFLOAT => self.take(8).map(|_| Object::OtherScalar)?,
            op::BINBYTES | op::SHORT_BINBYTES => {
                self.counted(opcode == op::SHORT_BINBYTES).map(|_| Object::OtherScalar)?
            }
            // Python 2 wrote names as strings of bytes, which `torch.load` also reads as UTF-8.
            op::BINUNICODE | op::SHORT_BINUNICODE | op::BINSTRING | op::SHORT_BINSTRING => {
                let is_short = matches!(opcode, op::SHORT_BINUNICODE | op::SHORT_BINSTRING);
                str::from_utf8(self.counted(is_short)?).map_or(Object::OtherScalar, Object::Text)
            }
            op::EMPTY_TUPLE | op::EMPTY_LIST | op::EMPTY_SET => Object::Sequence(Vec::new()),
            op::TUPLE => Object::Sequence(self.pop_to_mark()?),
            op::TUPLE1..=op::TUPLE3 => {
                Object::Sequence(self.pop_many(usize::from(opcode - op::TUPLE1) + 1)?)
            }
            op::EMPTY_DICT => Object::Dict(Vec::new()),
            op::GLOBAL => {
                let module = self.line()?;
                let name = self.line()?;
                self.global(module, name)?
            }
            op::STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                match (self.get(module), self.get(name)) {
                    (Object::Text(module), Object::Text(name)) => self.global(module, name)?,
                    _ => return Err(self.malformed("a name is not text")),
                }
            }
            op::REDUCE => {
                let arguments = self.pop()?;
                let function = self.pop()?;
                match self.get(function) {
                    Object::Global("OrderedDict") => self.ordered_dict(arguments)?,
                    _ => Object::Call { function, arguments },
                }
            }
            op::BINPERSID => Object::Persistent(self.pop()?),
            _ => {
                let problem = format!(
                    "its pickle has the instruction {opcode:#04x}, which `torch.save` does not write \
                     for tensors and plain containers; the file is damaged or holds something else"
                );
                return Err(Error::file(self.path, problem));
            }
        })
    }

    fn global(&self, module: &'a str, name: &'a str) -> Result<Object<'a>> {
        if (module, name) == ("collections", "OrderedDict") || (self.is_known)(module, name) {
            return Ok(Object::Global(name));
        }
        let full_name = format!("{module:.NAME_BYTES$}.{name:.NAME_BYTES$}");
        let problem = format!(
            "its pickle names {full_name:?}, and only tensors and plain containers are read. Nothing \
             was run. If you trust the file, load it in Python and save the state dict alone: \
             torch.save(model.state_dict(), FILE)"
        );
        Err(Error::file(self.path, problem))
    }

    /// Python 3 makes an `OrderedDict` empty and then sets its items. Python 2 passed it a list of pairs.
    fn ordered_dict(&mut self, arguments: Id) -> Result<Object<'a>> {
        let sequence = |id| match self.get(id) {
            Object::Sequence(items) => Some(&items[..]),
            _ => None,
        };
        let entries: Option<Vec<[Id; 2]>> = match sequence(arguments) {
            Some([]) => Some(Vec::new()),
            Some(&[pairs]) => sequence(pairs).and_then(|pairs| {
                pairs.iter().map(|&pair| sequence(pair)?.try_into().ok()).collect()
            }),
            _ => None,
        };
        let entries =
            entries.ok_or_else(|| self.malformed("an OrderedDict is not made of pairs"))?;
        // One long list could be copied again and again, at a few instructions each time.
        self.count_instructions(entries.len())?;
        Ok(Object::Dict(entries))
    }

    fn count_instructions(&mut self, count: usize) -> Result<()> {
        self.instructions += count;
        let shown = self.path.display();
        let what = format_args!("the number of pickle instructions in {shown}");
        limits::check(what, self.instructions, INSTRUCTIONS)
    }

    fn malformed(&self, problem: &str) -> Error {
        cut_off(self.path, format_args!("its pickle is unreadable ({problem})"))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.input.split_off(..count).ok_or_else(|| self.malformed("it ends early"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.take(N)?;
        Ok(std::array::from_fn(|index| bytes[index]))
    }

    /// A number of one byte or of four.
    fn unsigned(&mut self, is_short: bool) -> Result<usize> {
        Ok(if is_short {
            u8::from_le_bytes(self.bytes()?).into()
        } else {
            u32::from_le_bytes(self.bytes()?) as usize
        })
    }

    /// Bytes that follow their own count.
    fn counted(&mut self, is_short: bool) -> Result<&'a [u8]> {
        let count = self.unsigned(is_short)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a str> {
        let end = self.input.iter().take(NAME_BYTES).position(|&byte| byte == b'\n');
        let end = end.ok_or_else(|| self.malformed("a name does not end"))?;
        let line = self.take(end + 1)?;
        str::from_utf8(&line[..end]).map_err(|_| self.malformed("a name is not text"))
    }

    fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0 as usize]
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| self.malformed("its stack is empty"))
    }

    fn top_object(&mut self) -> Result<&mut Object<'a>> {
        let id = self.top()?;
        Ok(&mut self.objects[id.0 as usize])
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(|| self.malformed("its stack is empty"))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let height = self.stack.len().checked_sub(count);
        Ok(self.stack.split_off(height.ok_or_else(|| self.malformed("its stack is empty"))?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let height = self.marks.pop().filter(|&height| height <= self.stack.len());
        Ok(self.stack.split_off(height.ok_or_else(|| self.malformed("a mark is missing"))?))
    }
}

/// An integer in two's complement, with its low byte first.
fn long_integer(bytes: &[u8]) -> Object<'static> {
    let is_negative = bytes.last().is_some_and(|&high| high >= 0x80);
    let mut extended = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = extended.get_mut(..bytes.len()) else { return Object::OtherScalar };
    low.copy_from_slice(bytes);
    Object::Integer(i64::from_le_bytes(extended))
}
