package fakeowner

// This architecture has only the newer forms.
var olderForms []form
