//! The grammar of the Java Object Serialization Stream Protocol.

use std::rc::Rc;

use super::input::{Input, get_primitive_width};
use super::jdk_types::{convert_jdk_type, is_map};
use super::{Entry, Graph, Handle, ParseError, Value};

/// Bounds the recursion.
const MAX_DEPTH: usize = 100;
/// Bounds the work for one object, which takes only six bytes however many classes it has.
const MAX_ANCESTORS: usize = 32;

const NULL: u8 = 0x70;
const REFERENCE: u8 = 0x71;
const CLASS_DESCRIPTION: u8 = 0x72;
const OBJECT: u8 = 0x73;
const STRING: u8 = 0x74;
const ARRAY: u8 = 0x75;
const CLASS: u8 = 0x76;
const BLOCK: u8 = 0x77;
const END_OF_BLOCKS: u8 = 0x78;
const LONG_BLOCK: u8 = 0x7a;
const LONG_STRING: u8 = 0x7c;
const PROXY_DESCRIPTION: u8 = 0x7d;
const ENUM: u8 = 0x7e;
const FIRST_HANDLE: u64 = 0x7e_0000;

const HAS_WRITE_METHOD: u8 = 0x01;
const EXTERNALIZABLE: u8 = 0x04;
const WRITES_BLOCKS: u8 = 0x08;

const TOO_DEEP: ParseError = ParseError("is nested too deeply");
const NO_CLASS: ParseError = ParseError("lacks a class description");

/// How the objects of a class are laid out.
#[derive(Default)]
pub struct Class {
    name: Rc<str>,
    flags: u8,
    /// Names and type codes.
    fields: Vec<(Rc<str>, u8)>,
    /// Superclasses, base class first, which is the order of their data in the stream.
    ancestors: Vec<Rc<Class>>,
}

struct Parser<'a> {
    input: Input<'a>,
    entries: Vec<Entry>,
    depth: usize,
}

pub fn parse_graph(content: &[u8]) -> Result<Graph, ParseError> {
    let mut parser = Parser { input: Input(content), entries: Vec::new(), depth: 0 };
    let root = parser.read_value()?;
    if !parser.input.0.is_empty() {
        return Err(ParseError("has trailing data after its first value"));
    }
    let entries = parser.entries;
    Ok(Graph { entries, root })
}

impl Parser<'_> {
    fn read_value(&mut self) -> Result<Value, ParseError> {
        if self.depth == MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        self.depth += 1;
        let value = match self.input.read_byte()? {
            NULL => Ok(Value::Null),
            REFERENCE => self.read_reference(),
            STRING => self.read_entry(|parser| parser.input.read_text(2).map(Entry::Text)),
            LONG_STRING => self.read_entry(|parser| parser.input.read_text(8).map(Entry::Text)),
            CLASS_DESCRIPTION => self.read_entry(Self::read_class_description),
            PROXY_DESCRIPTION => self.read_entry(Self::read_proxy_description),
            OBJECT => self.read_instance(Self::read_object),
            ARRAY => self.read_instance(Self::read_array),
            ENUM => self.read_instance(|parser, _| parser.read_value().map(|_name| Entry::Opaque)),
            CLASS => self.read_instance(|_, _| Ok(Entry::Opaque)),
            _ => Err(ParseError("has an unknown tag")),
        };
        self.depth -= 1;
        value
    }

    fn read_reference(&mut self) -> Result<Value, ParseError> {
        let index = self.input.read_number(4)?.checked_sub(FIRST_HANDLE);
        match index.and_then(|index| usize::try_from(index).ok()) {
            Some(index) if index < self.entries.len() => Ok(Value::Handle(Handle(index))),
            _ => Err(ParseError("refers to a value that it does not have")),
        }
    }

    /// Assigns the next handle before calling `read`, because an object's fields may refer to the object.
    fn read_entry(&mut self, read: impl FnOnce(&mut Self) -> Result<Entry, ParseError>) -> Result<Value, ParseError> {
        let index = self.entries.len();
        self.entries.push(Entry::Opaque);
        self.entries[index] = read(self)?;
        Ok(Value::Handle(Handle(index)))
    }

    fn read_instance(
        &mut self,
        read: fn(&mut Self, &Rc<Class>) -> Result<Entry, ParseError>,
    ) -> Result<Value, ParseError> {
        let class = self.read_class()?.ok_or(NO_CLASS)?;
        self.read_entry(|parser| read(parser, &class))
    }

    fn resolve_handle(&self, value: Value) -> &Entry {
        match value {
            Value::Handle(Handle(index)) => &self.entries[index],
            _ => &Entry::Opaque,
        }
    }

    /// A class description that is still being parsed is [`Entry::Opaque`], so no class can be its own ancestor.
    fn read_class(&mut self) -> Result<Option<Rc<Class>>, ParseError> {
        let value = self.read_value()?;
        match self.resolve_handle(value) {
            Entry::Class(class) => Ok(Some(class.clone())),
            _ if value == Value::Null => Ok(None),
            _ => Err(NO_CLASS),
        }
    }

    fn read_class_description(&mut self) -> Result<Entry, ParseError> {
        let name = self.input.read_text(2)?;
        let _serial_version = self.input.read_bytes(8)?;
        let flags = self.input.read_byte()?;
        let mut fields = Vec::new();
        for _ in 0..self.input.read_number(2)? {
            let code = self.input.read_byte()?;
            fields.push((self.input.read_text(2)?, code));
            if is_reference(code) {
                let _type_name = self.read_value()?;
            }
        }
        let ancestors = Vec::new();
        self.finish_class(Class { name, flags, fields, ancestors })
    }

    fn read_proxy_description(&mut self) -> Result<Entry, ParseError> {
        for _ in 0..self.input.read_number(4)? {
            let _interface = self.input.read_length_prefixed(2)?;
        }
        self.finish_class(Class::default())
    }

    fn finish_class(&mut self, mut class: Class) -> Result<Entry, ParseError> {
        self.read_custom_data()?;
        if let Some(parent) = self.read_class()? {
            if parent.ancestors.len() == MAX_ANCESTORS {
                return Err(TOO_DEEP);
            }
            class.ancestors.clone_from(&parent.ancestors);
            class.ancestors.push(parent);
        }
        Ok(Entry::Class(Rc::new(class)))
    }

    /// Reads the data that `writeObject` or `writeExternal` wrote. Returns its objects, and skips its block data.
    fn read_custom_data(&mut self) -> Result<Vec<Value>, ParseError> {
        let mut values = Vec::new();
        while !self.input.consume_tag(END_OF_BLOCKS) {
            if self.input.consume_tag(BLOCK) {
                self.input.read_length_prefixed(1)?;
            } else if self.input.consume_tag(LONG_BLOCK) {
                self.input.read_length_prefixed(4)?;
            } else {
                values.push(self.read_value()?);
            }
        }
        Ok(values)
    }

    fn read_array(&mut self, class: &Rc<Class>) -> Result<Entry, ParseError> {
        let [b'[', code, ..] = *class.name.as_bytes() else {
            return Err(NO_CLASS);
        };
        let length = self.input.read_number(4)?;
        if !is_reference(code) {
            self.input.read_bytes(length * get_primitive_width(code)?)?;
            return Ok(Entry::Opaque);
        }
        let items: Result<_, _> = (0..length).map(|_| self.read_value()).collect();
        items.map(Entry::List)
    }

    fn read_object(&mut self, class: &Rc<Class>) -> Result<Entry, ParseError> {
        if class.flags & EXTERNALIZABLE != 0 {
            if class.flags & WRITES_BLOCKS == 0 {
                return Err(ParseError("has data that only its own class can read"));
            }
            return self.read_custom_data().map(|_| Entry::Opaque);
        }
        let mut fields = Vec::new();
        let mut custom = Vec::new();
        for level in class.ancestors.iter().chain([class]) {
            for (name, code) in &level.fields {
                let value = if is_reference(*code) { self.read_value()? } else { self.input.read_primitive(*code)? };
                fields.push((name.clone(), value));
            }
            if level.flags & HAS_WRITE_METHOD != 0 {
                custom = self.read_custom_data()?;
            }
            if is_map(&level.name) {
                fields = self.collect_map_entries(&std::mem::take(&mut custom));
            }
        }
        Ok(convert_jdk_type(&class.name, &fields, custom).unwrap_or(Entry::Object(fields)))
    }

    fn collect_map_entries(&self, keys_and_values: &[Value]) -> Vec<(Rc<str>, Value)> {
        let pairs = keys_and_values.as_chunks().0.iter();
        let entries = pairs.filter_map(|&[key, value]| match self.resolve_handle(key) {
            Entry::Text(key) => Some((key.clone(), value)),
            _ => None,
        });
        entries.collect()
    }
}

fn is_reference(code: u8) -> bool {
    matches!(code, b'L' | b'[')
}
