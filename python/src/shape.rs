//! The items of a tensor, and indexing them into a layout.

use std::iter;
use std::sync::Arc;

use anyverbs_engine::Layout;
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PyRange, PySlice, PyTuple};

use crate::error::invalid;

/// Where each item of a tensor lies. Every offset is in bytes, and within the tensor's memory.
#[derive(Clone)]
pub(crate) struct Shape {
    offset: usize,
    pub(crate) itemsize: usize,
    /// The outermost first.
    axes: Vec<Axis>,
}

#[derive(Clone)]
struct Axis {
    count: usize,
    stride: usize,
    /// The multiple of the stride for each position, unless that is the position itself.
    steps: Option<Arc<[usize]>>,
}

impl Axis {
    fn step(&self, position: usize) -> usize {
        self.steps.as_ref().map_or(position, |steps| steps[position])
    }

    fn listing(&self, positions: impl Iterator<Item = usize>) -> Self {
        let steps: Arc<[_]> = positions.map(|position| self.step(position)).collect();
        Self { count: steps.len(), stride: self.stride, steps: Some(steps) }
    }

    /// Reads an index, which may count from the end.
    fn position(&self, number: usize, index: &Bound<'_, PyAny>) -> PyResult<usize> {
        let (py, count) = (index.py(), self.count);
        let position = match index.extract::<isize>() {
            _ if index.is_instance_of::<PyBool>() => return Err(not_an_index(index)),
            Ok(index) if index < 0 => count.checked_add_signed(index),
            Ok(index) => Some(index as usize),
            Err(error) if error.is_instance_of::<PyOverflowError>(py) => None,
            Err(_) => return Err(not_an_index(index)),
        };
        position.filter(|&position| position < count).ok_or_else(|| {
            let sentence =
                format!("index {index} is out of range for axis {number} of size {count}");
            PyIndexError::new_err(sentence)
        })
    }
}

fn not_an_index(index: &Bound<'_, PyAny>) -> PyErr {
    PyTypeError::new_err(format!(
        "cannot index with {:?}: give an integer, a slice, `...` or a flat list of integers",
        index.get_type()
    ))
}

impl Shape {
    /// Without `strides` it is contiguous, in C's order.
    pub(crate) fn new(
        itemsize: usize,
        counts: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Self, String> {
        let (mut axes, mut dense) = (Vec::new(), itemsize);
        for (number, &count) in counts.iter().enumerate().rev() {
            let stride = match strides.map(|strides| strides[number]) {
                Some(stride) if count > 1 => usize::try_from(stride).map_err(|_| {
                    format!("axis {number} runs backwards, with a stride of {stride} bytes")
                })?,
                _ => dense,
            };
            axes.insert(0, Axis { count, stride, steps: None });
            dense = dense.saturating_mul(count);
        }
        Ok(Self { offset: 0, itemsize, axes })
    }

    pub(crate) fn counts(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.count).collect()
    }

    /// The bytes from the first item to the end of the last, before any indexing. It saturates.
    pub(crate) fn span(&self) -> usize {
        let extend = |span: usize, axis: &Axis| {
            Some(span.saturating_add(axis.count.checked_sub(1)?.saturating_mul(axis.stride)))
        };
        self.axes.iter().try_fold(self.itemsize, extend).filter(|_| self.itemsize > 0).unwrap_or(0)
    }

    pub(crate) fn layout(&self) -> Layout {
        let (mut run, mut axes) = (self.itemsize, self.axes.iter().rev().peekable());
        while let Some(axis) = axes.next_if(|axis| axis.steps.is_none() && axis.stride == run) {
            run *= axis.count;
        }
        axes.fold(Layout::pieces([(self.offset, run)]), |layout, axis| match &axis.steps {
            None => layout.repeat(axis.count, axis.stride),
            Some(steps) => layout.gather(axis.stride, steps.iter().copied()),
        })
    }

    /// Applies what stands between a tensor's brackets.
    pub(crate) fn index(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let keys = match key.cast::<PyTuple>() {
            Ok(tuple) => tuple.iter().collect(),
            Err(_) => vec![key.clone()],
        };
        let is_ellipsis = |key: &Bound<'_, PyAny>| key.is_instance_of::<PyEllipsis>();
        let (ours, given) = (self.axes.len(), keys.iter().filter(|it| !is_ellipsis(it)).count());
        if given > ours {
            return Err(PyIndexError::new_err(format!(
                "{given} indices are given for {ours} axes"
            )));
        } else if keys.len() > given + 1 {
            return Err(PyIndexError::new_err("an index can have only one `...`"));
        }
        let mut result = Self { axes: Vec::new(), ..*self };
        let (mut number, mut lists) = (0, 0);
        for key in keys {
            if is_ellipsis(&key) {
                result.axes.extend_from_slice(&self.axes[number..][..ours - given]);
                number += ours - given;
            } else {
                lists += usize::from(result.select(&self.axes[number], number, key)?);
                number += 1;
            }
        }
        result.axes.extend_from_slice(&self.axes[number..]);
        match lists {
            0 | 1 => Ok(result),
            // NumPy would pair their elements, which no layout expresses.
            _ => Err(invalid(
                "cannot index with more than one list; for all their combinations, apply one at a \
                 time, as in `x[layers][:, blocks]`",
            )),
        }
    }

    /// Adds what `key` selects of an axis. Returns whether it is a list.
    fn select(&mut self, axis: &Axis, number: usize, mut key: Bound<'_, PyAny>) -> PyResult<bool> {
        if let Ok(slice) = key.cast::<PySlice>() {
            return self.slice(axis, slice).map(|()| false);
        }
        // An array or a tensor, also on a GPU, is read much faster whole.
        if !(key.is_instance_of::<PyInt>() || key.is_instance_of::<PyList>())
            && let Some(tolist) = key.getattr_opt(intern!(key.py(), "tolist"))?
        {
            key = tolist.call0()?;
        }
        let is_list = key.is_instance_of::<PyList>()
            || key.is_instance_of::<PyTuple>()
            || key.is_instance_of::<PyRange>();
        if is_list {
            let positions = key.try_iter()?.map(|index| axis.position(number, &index?));
            self.axes.push(axis.listing(positions.collect::<PyResult<Vec<_>>>()?.into_iter()));
        } else {
            self.advance(axis, axis.position(number, &key)?);
        }
        Ok(is_list)
    }

    fn slice(&mut self, axis: &Axis, slice: &Bound<'_, PySlice>) -> PyResult<()> {
        let range = slice.indices(isize::try_from(axis.count)?)?;
        let (start, step, count) = (range.start as usize, range.step as usize, range.slicelength);
        if range.step < 0 {
            return Err(invalid(format_args!(
                "cannot slice with the step {}: it must be positive; give a list of indices instead",
                range.step
            )));
        } else if axis.steps.is_some() {
            let positions = iter::successors(Some(start), |it| it.checked_add(step));
            self.axes.push(axis.listing(positions.take(count)));
        } else {
            self.advance(axis, start);
            self.axes.push(Axis { count, stride: axis.stride.saturating_mul(step), steps: None });
        }
        Ok(())
    }

    /// It saturates only for an empty result.
    fn advance(&mut self, axis: &Axis, position: usize) {
        self.offset = self.offset.saturating_add(axis.step(position).saturating_mul(axis.stride));
    }
}
